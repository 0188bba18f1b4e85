from ensemblab.stages.expand import main

if __name__ == "__main__":
    main()
