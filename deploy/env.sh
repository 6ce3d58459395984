# The environment of Ray and kvrelay on each machine. install.sh has ~/.bashrc read it.
export PATH="$HOME/kvrelay-venv/bin:$PATH"
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_worker_niceness=0 # at Ray's own 15, any busy neighbour starves the workers
ulimit -Sn "$(ulimit -Hn)"
ulimit -Sl "$(ulimit -Hl)" # RDMA pins memory
