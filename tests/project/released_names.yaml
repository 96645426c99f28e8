mhc: ['*--version', '*--plugin', '*--debug']
mhc compare: ['*--output-dir', '*--kinds', '*--presets', '*--seeds', '*--learning-rates', '*--max-steps', '*--resume',
  '*--config', '*--data', '*--text-field', '*--encoding', '*--quoting', '*--split', '*--subset', '*--stream', '*--debug']
mhc data: ['*--show', '*--text-field', '*--encoding', '*--quoting', '*--split', '*--subset', '*--stream', '*--debug']
mhc eval: ['*--output-dir', '*--tasks', '*--text', '*--data-dir', '*--limit', '*--batch-size', '*--max-length', '*--device',
  '*--dtype', '*--peft', '*--overwrite', '*--text-field', '*--encoding', '*--quoting', '*--split', '*--subset', '*--debug']
mhc export: ['*--format', '*--dtype', '*--output-dir', '*--debug']
mhc generate: ['*--prompt', '*--chat', '*--max-new-tokens', '*--temperature', '*--seed', '*--device', '*--dtype', '*--debug']
mhc inspect: ['*--output-dir', '*--data', '*--max-tokens', '*--text-field', '*--encoding', '*--quoting', '*--split', '*--subset',
  '*--stream', '*--debug']
mhc push: ['*--private', '*--dtype', '*--revision', '*--dry-run', '*--results', '*--stability', '*--new-card', '*--debug']
mhc serve: ['*--host', '*--port', '*--device', '*--dtype', '*--debug']
mhc tokenize: ['*--tokenizer', '*--output-dir', '*--workers', '*--text-field', '*--encoding', '*--quoting', '*--split',
  '*--subset', '*--stream', '*--debug']
mhc train: ['*--output-dir', '*--config', '*--preset', '*--hc-kind', '*--data', '*--data-weights', '*--eval-data', '*--document-masking',
  '*--tokenizer', '*--model', '*--model-type', '*--model-config', '*--max-steps', '*--save-steps', '*--seed', '*--optim',
  '*--embedding-lr-scale', '*--hc-lr-scale', '*--hc-stream-dtype', '*--stream-recompute', '*--dry-run', '*--resume', '*--overwrite',
  '*--expert-parallel-size', '*--pipeline-parallel-size', '*--num-processes', '*--device-memory', '*--lora', '*--lora-rank',
  '*--connections-only', '*--freeze-connections', '*--text-field', '*--encoding', '*--quoting', '*--split', '*--subset',
  '*--stream', '*--debug']
mhc upgrade: ['*--output-dir', '*--hc-kind', '*--hc-mult', '*--debug']
mhc_configuration.MHCDeepseekV3Config: ['*hc_kind=''mhc''', '*hc_mult=4', '*hc_sinkhorn_iters=20', '*hc_eps=1e-06', '*hc_scale_init=0.01',
  '*hc_collapse=''mean''', '*hc_sinkhorn_order=''columns_first''', '*hc_eps_placement=''everywhere''', '*hc_clamp_min=None',
  '*hc_clamp_max=None', '*mhc_format_version=1']
mhc_configuration.MHCDeepseekV3Config.from_preset: [name, '*overrides']
mhc_eval.TASKS_PATH: []
mhc_eval.TEXT_METRIC_PATH: []
mhc_eval.inspect_model: [model, input_ids]
mhc_kernels.hyper_connect: [streams, branch, fn, base, scale, iters=20, eps=1e-06, norm_eps=1e-06, backend='auto', '*sinkhorn_order=''columns_first''',
  '*eps_placement=''everywhere''', '*clamp_min=None', '*clamp_max=None']
mhc_training.ExpertBalancer: [model, rate=None, sequence_loss_weight=0.0001]
mhc_training.ExpertBalancer.remove: []
mhc_training.ExpertBalancer.step: []
mhc_training.ExpertBalancingCallback: [rate=None, sequence_loss_weight=0.0001]
mhc_training.lora_config: [model, rank=16, '*train_connections=True', '*options']
mhc_training.parameter_groups: [model, weight_decay=0.1, '*learning_rate=None', '*embedding_lr_scale=1.0', '*hc_lr_scale=1.0']
mhc_training.shard_model: [model, param_dtype=None, '*options']
mhc_training.step_schedule: [optimizer, warmup_steps, total_steps, '*decay_share=0.0']
modeling_mhc (Gemma3Text): ['*MHCGemma3TextConfig', '*MHCGemma3TextModel', '*MHCGemma3ForCausalLM', '*MHCGemma3TextForSequenceClassification']
modeling_mhc (Llama): ['*MHCLlamaConfig', '*MHCLlamaModel', '*MHCLlamaForCausalLM', '*MHCLlamaForSequenceClassification',
  '*MHCLlamaForTokenClassification', '*MHCLlamaForQuestionAnswering']
modeling_mhc (Mistral): ['*MHCMistralConfig', '*MHCMistralModel', '*MHCMistralForCausalLM', '*MHCMistralForSequenceClassification',
  '*MHCMistralForTokenClassification', '*MHCMistralForQuestionAnswering']
modeling_mhc (Mixtral): ['*MHCMixtralConfig', '*MHCMixtralModel', '*MHCMixtralForCausalLM', '*MHCMixtralForSequenceClassification',
  '*MHCMixtralForTokenClassification', '*MHCMixtralForQuestionAnswering']
modeling_mhc (Olmo2): ['*MHCOlmo2Config', '*MHCOlmo2Model', '*MHCOlmo2ForCausalLM', '*MHCOlmo2ForSequenceClassification']
modeling_mhc (Phi3): ['*MHCPhi3Config', '*MHCPhi3Model', '*MHCPhi3ForCausalLM', '*MHCPhi3ForSequenceClassification', '*MHCPhi3ForTokenClassification']
modeling_mhc (Qwen2): ['*MHCQwen2Config', '*MHCQwen2Model', '*MHCQwen2ForCausalLM', '*MHCQwen2ForSequenceClassification',
  '*MHCQwen2ForTokenClassification', '*MHCQwen2ForQuestionAnswering']
modeling_mhc (Qwen3): ['*MHCQwen3Config', '*MHCQwen3Model', '*MHCQwen3ForCausalLM', '*MHCQwen3ForSequenceClassification',
  '*MHCQwen3ForTokenClassification', '*MHCQwen3ForQuestionAnswering']
modeling_mhc (Qwen3Moe): ['*MHCQwen3MoeConfig', '*MHCQwen3MoeModel', '*MHCQwen3MoeForCausalLM', '*MHCQwen3MoeForSequenceClassification',
  '*MHCQwen3MoeForTokenClassification', '*MHCQwen3MoeForQuestionAnswering']
modeling_mhc (SmolLM3): ['*MHCSmolLM3Config', '*MHCSmolLM3Model', '*MHCSmolLM3ForCausalLM', '*MHCSmolLM3ForSequenceClassification',
  '*MHCSmolLM3ForTokenClassification', '*MHCSmolLM3ForQuestionAnswering']
modeling_mhc.Constraint: [n]
modeling_mhc.Constraint.initial_logits: []
modeling_mhc.HyperConnection: [hidden_size, sublayer_index, '*num_streams=4', '*iters=20', '*eps=1e-06', '*norm_eps=1e-06',
  '*scale_init=0.01', '*backend=None', '*sinkhorn_order=''columns_first''', '*eps_placement=''everywhere''', '*clamp_min=None',
  '*clamp_max=None']
modeling_mhc.HyperConnection.forward: [streams, branch, '*return_maps=False', '*trail=None']
modeling_mhc.HyperConnection.reset_parameters: []
modeling_mhc.MHCDeepseekV3Config: ['*hc_kind=''mhc''', '*hc_mult=4', '*hc_sinkhorn_iters=20', '*hc_eps=1e-06', '*hc_scale_init=0.01',
  '*hc_collapse=''mean''', '*hc_sinkhorn_order=''columns_first''', '*hc_eps_placement=''everywhere''', '*hc_clamp_min=None',
  '*hc_clamp_max=None', '*mhc_format_version=1']
modeling_mhc.MHCDeepseekV3Config.from_preset: [name, '*overrides']
modeling_mhc.MHCDeepseekV3ForCausalLM: [config]
modeling_mhc.MHCDeepseekV3ForCausalLM.disable_stream_recompute: []
modeling_mhc.MHCDeepseekV3ForCausalLM.enable_stream_recompute: [block_size=None]
modeling_mhc.MHCDeepseekV3ForCausalLM.forward: [input_ids=None, attention_mask=None, position_ids=None, cache=None, inputs_embeds=None,
  labels=None, use_cache=None, logits_to_keep=0, '*skip_logits=False', '*kwargs']
modeling_mhc.MHCDeepseekV3ForCausalLM.set_hc_backend: [backend]
modeling_mhc.MHCDeepseekV3ForCausalLM.set_hc_stream_dtype: [dtype]
modeling_mhc.MHCDeepseekV3ForSequenceClassification: [config]
modeling_mhc.MHCDeepseekV3ForSequenceClassification.disable_stream_recompute: []
modeling_mhc.MHCDeepseekV3ForSequenceClassification.enable_stream_recompute: [block_size=None]
modeling_mhc.MHCDeepseekV3ForSequenceClassification.forward: [input_ids=None, attention_mask=None, position_ids=None,
  cache=None, inputs_embeds=None, labels=None, use_cache=None, '*kwargs']
modeling_mhc.MHCDeepseekV3ForSequenceClassification.set_hc_backend: [backend]
modeling_mhc.MHCDeepseekV3ForSequenceClassification.set_hc_stream_dtype: [dtype]
modeling_mhc.MHCDeepseekV3ForTokenClassification: [config]
modeling_mhc.MHCDeepseekV3ForTokenClassification.disable_stream_recompute: []
modeling_mhc.MHCDeepseekV3ForTokenClassification.enable_stream_recompute: [block_size=None]
modeling_mhc.MHCDeepseekV3ForTokenClassification.forward: [input_ids=None, attention_mask=None, position_ids=None, cache=None,
  inputs_embeds=None, labels=None, use_cache=None, '*kwargs']
modeling_mhc.MHCDeepseekV3ForTokenClassification.set_hc_backend: [backend]
modeling_mhc.MHCDeepseekV3ForTokenClassification.set_hc_stream_dtype: [dtype]
modeling_mhc.MHCDeepseekV3Model: [config]
modeling_mhc.MHCDeepseekV3Model.disable_stream_recompute: []
modeling_mhc.MHCDeepseekV3Model.enable_stream_recompute: [block_size=None]
modeling_mhc.MHCDeepseekV3Model.forward: [input_ids=None, attention_mask=None, position_ids=None, cache=None, inputs_embeds=None,
  use_cache=None, '*output_hc_streams=False', '*output_hc_maps=False', '*kwargs']
modeling_mhc.MHCDeepseekV3Model.set_hc_backend: [backend]
modeling_mhc.MHCDeepseekV3Model.set_hc_stream_dtype: [dtype]
modeling_mhc.add_hyper_connections: [model, '*fields']
modeling_mhc.collapse_streams: [streams]
modeling_mhc.expand_streams: [hidden_states, num_streams=4]
modeling_mhc.register_constraint: [name]
modeling_mhc.use_fused_kernels: [model, enabled=True, '*backend=None']
