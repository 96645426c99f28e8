# FSDP2 on one node. --num_processes overrides the count.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT  # Each process writes its own part of a checkpoint.
  fsdp_cpu_ram_efficient_loading: false
mixed_precision: bf16
num_machines: 1
num_processes: 8
