"""The batch, units, masks, frames, flags and failure codes that all layers share."""
