"""Fused attention: three passes, written once over the tile products that each target offers."""
