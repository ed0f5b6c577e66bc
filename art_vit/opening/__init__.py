"""From what users type, such as the name of a model, a defence or a plug-in, to the thing itself."""
