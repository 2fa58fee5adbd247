from tilewright_app.cli import main

main()
