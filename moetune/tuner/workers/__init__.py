"""The child processes that compile and measure, and the code that runs only inside them."""
