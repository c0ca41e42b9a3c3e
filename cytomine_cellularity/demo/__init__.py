"""The demo, and the stand-in Cytomine that it and the tests run against."""
