"""The mode native: our own forward pass for the BERT family, which needs neither torch nor a compile."""
