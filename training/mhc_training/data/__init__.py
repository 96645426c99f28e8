"""From the user's files to training sequences. Nothing here holds a whole corpus in memory."""
