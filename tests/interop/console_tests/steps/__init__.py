"""What a user does in each view. A step takes the page and a client of the gateway."""
