from ensemblab.stages.data import link

if __name__ == "__main__":
    link()
