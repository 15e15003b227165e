"""`python -m gym_host` is `gym-host`."""

if __name__ == "__main__":
    try:
        from gym_host.cli.main import main
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    main()
