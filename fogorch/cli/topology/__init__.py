"""`fogorch topology`: the network as tables, or as a drawing."""
