"""What the tests and bench/ share: real processes, in networks of their own."""
