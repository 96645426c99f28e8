# The ablation of the paper's Table 1, which frees the maps of hyper-connections one at a time:
#   mhc compare --arms examples/ablation.yaml --output-dir runs/ablation
residual:
res: {hc_kind: hc, hc_pre: fixed, hc_post: fixed}
res+pre: {hc_kind: hc, hc_post: fixed}
hc:  # All three.
