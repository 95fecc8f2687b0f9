"""Whatever guesses a sequence's next tokens. A guess can only change how soon an answer comes."""
