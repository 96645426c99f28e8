# llama-cpp-python forces this on, though it never loads that library. It is half of the build.
set(LLAMA_BUILD_COMMON OFF)
