"""Each module is one benchmark: `make bench NAME=module`. Its last line of output is JSON."""
