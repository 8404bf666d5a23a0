"""What the records of trials show: their costs, the direction of the score, and what the model makes of them."""
