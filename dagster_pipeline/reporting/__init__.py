"""The numbers that describe a build, and the page that shows them."""
