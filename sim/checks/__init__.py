"""The checks of fault runs and stories. They expect what users asked for, whatever the nodes say."""
