"""The dockable views of one model. Each draws the document and sends it commands."""
