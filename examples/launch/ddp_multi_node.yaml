# DDP on several nodes that share the output folder. Give each its --machine_rank, and all --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16  # Over all nodes.
main_process_port: 29500
rdzv_backend: static
same_network: true
