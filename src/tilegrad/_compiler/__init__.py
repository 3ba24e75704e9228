"""From a graph to launches: rewrite, layout, fusion, lowering, schedule, memory."""
