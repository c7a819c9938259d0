"""The request and reply shapes of other servers, which their clients expect."""
