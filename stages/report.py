from ensemblab.stages.report import main

if __name__ == "__main__":
    main()
