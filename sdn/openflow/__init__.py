"""The OpenFlow 1.3 application. Only `server`, `messages` and `switches` know os-ken, or do any I/O."""
