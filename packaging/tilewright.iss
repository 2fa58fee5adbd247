; Inno Setup 6's recipe for dist\Tilewright-setup.exe, from the folder that packaging/build makes.
; It installs for the current user, with a Start menu entry and a place in "Open with".

#define Studio "{app}\tilewright-studio.exe"

[Setup]
AppId=Tilewright
AppName=Tilewright
AppVerName=Tilewright
DefaultDirName={autopf}\Tilewright
DisableProgramGroupPage=yes
PrivilegesRequired=lowest
ArchitecturesAllowed=x64compatible
ArchitecturesInstallIn64BitMode=x64compatible
MinVersion=10.0
ChangesAssociations=yes
UninstallDisplayIcon={#Studio}
OutputDir=..\dist
OutputBaseFilename=Tilewright-setup

[InstallDelete]
; An earlier release's modules must not be found.
Type: filesandordirs; Name: "{app}\_internal"

[Files]
Source: "..\dist\tilewright\*"; DestDir: "{app}"; Flags: recursesubdirs ignoreversion

[Icons]
Name: "{autoprograms}\Tilewright"; Filename: "{#Studio}"

[Registry]
Root: HKA; Subkey: "Software\Classes\Tilewright.File"; ValueType: string; ValueData: "Model or project"; Flags: uninsdeletekey
Root: HKA; Subkey: "Software\Classes\Tilewright.File\shell\open\command"; ValueType: string; ValueData: """{#Studio}"" studio ""%1"""
Root: HKA; Subkey: "Software\Classes\.onnx\OpenWithProgids"; ValueType: string; ValueName: "Tilewright.File"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.tflite\OpenWithProgids"; ValueType: string; ValueName: "Tilewright.File"; Flags: uninsdeletevalue
Root: HKA; Subkey: "Software\Classes\.tilewright\OpenWithProgids"; ValueType: string; ValueName: "Tilewright.File"; Flags: uninsdeletevalue
