"""`fogorch doctor`: what is wrong with this machine as a node, and how to mend it. It changes nothing."""
