# Table 4 of the mHC paper. Each member wraps a stock task, and its other keys override that task's.
# Overriding in the list, as in `- {task: mmlu, num_fewshot: 5}`, would hang or lose a stock group's subtasks.
group: mhc_paper
task:
  - mhc_bbh
  - mhc_drop
  - mhc_gsm8k
  - mhc_hellaswag
  - mhc_math
  - mhc_mmlu
  - mhc_piqa
  - mhc_triviaqa
metadata:
  version: 1
