"""Runs over whole surveys: streamed, resumable, and written to a catalogue file."""

lazy from stellarlsu.survey.run import predict_survey
lazy from stellarlsu.survey.summary import Summary

__all__ = ["Summary", "predict_survey"]
