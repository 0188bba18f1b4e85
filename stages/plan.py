from ensemblab.stages.plan import main

if __name__ == "__main__":
    main()
