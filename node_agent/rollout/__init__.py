"""Rolling updates: which copies change next, and when to go back."""
