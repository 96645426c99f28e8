"""What PEFT and Liger need to know about our models. Their tables go by `config.model_type`."""
