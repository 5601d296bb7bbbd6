"""`fastfeed export`: a run as a plain model, which needs neither fastfeed, peft nor the base."""
