"""How much a gateway and a router carry, and add to the first token, when no model stands behind them."""
