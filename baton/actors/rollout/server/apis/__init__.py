"""One module for each API, which translates its requests and replies to and from Baton's own."""
