_target_: gaudi_on_cpu.GaudiOnCPU
lazy: true
