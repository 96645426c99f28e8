"""Turns the user's files into training sequences. Nothing here holds a whole corpus in memory."""
