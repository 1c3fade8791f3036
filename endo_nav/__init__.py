"""Real-time navigation for endoscopic surgery. Research software, not a medical device."""
