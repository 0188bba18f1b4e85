from ensemblab.stages.choose import main

if __name__ == "__main__":
    main()
