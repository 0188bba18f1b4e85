from ensemblab.stages.train import aggregate

if __name__ == "__main__":
    aggregate()
