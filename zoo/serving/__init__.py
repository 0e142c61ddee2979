"""Trained models: loading, fine-tuning, predicting from raw input, and exporting."""
