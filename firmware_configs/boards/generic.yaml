# Any other Linux machine. Every figure is an assumption: copy this file and put in your own.
name: generic
cores: 4
memory_mib: 2048
idle_w: 5.0
load_w: 25
train_gflops: 10  # modelled, one core
hot_c: 100  # A laptop's processor runs in the nineties by design.
