# FSDP2 on several nodes that share the output folder. Give each its --machine_rank, and all --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT  # Each process writes its own part of a checkpoint.
  fsdp_cpu_ram_efficient_loading: false
mixed_precision: bf16
num_machines: 2
num_processes: 16  # Over all nodes.
main_process_port: 29500
rdzv_backend: static
same_network: true
