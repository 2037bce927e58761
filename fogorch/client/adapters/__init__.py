"""Participants made of other libraries' models. None of those libraries is needed until one is used."""
