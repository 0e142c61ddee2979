"""What a comparison fits and scores: networks and twins here, and baselines beside this package."""
