"""Building a fitted pipeline: joining spectra to labels, fitting the steps and their errors."""
