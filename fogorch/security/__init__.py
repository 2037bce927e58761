"""Identity, signing, encryption, tokens and grants."""
