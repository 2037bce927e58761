"""The digital twin: providers have services, and services have resources, each with a value and a history."""
