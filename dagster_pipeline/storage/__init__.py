"""Where bytes are kept: folders on any filesystem, and the content-addressed cache in one of them."""
