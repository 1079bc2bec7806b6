"""What running source can spend: time, turns, depth and memory."""
