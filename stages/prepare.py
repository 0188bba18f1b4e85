from ensemblab.stages.data import prepare

if __name__ == "__main__":
    prepare()
