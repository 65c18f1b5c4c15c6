"""`seatrial init`: a first suite, from what the user brings."""
